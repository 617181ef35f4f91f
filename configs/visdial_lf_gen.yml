# The challenge starter's late fusion with the generative decoder.
_base_: visdial_lf_disc.yml
decoder: gen
batch_size: 224
micro_batch_size: 112
dropout: 0.2
