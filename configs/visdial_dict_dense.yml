# The hidden dictionary, step 2: tune it on the dense annotations. Give step 1's with --weights.
_base_: visdial_dense.yml
dictionary: alone
loss: r4
lr: 4e-3
warmup_epochs: 1
warmup_factor: 0.5
milestones: []
