# `python demo.py visdial` invents this data: dialogs about four animals, each a region of 24 features.
data: data/visdial_demo
cache_folder: data/visdial_demo/cache
encoder: hciae
p1: false  # some answers are in earlier rounds
step_per: dialog
glove: none
embedding_size: 32
hidden_size: 64
feature_size: 24
layers: 1
dropout: 0
dropout_fc: 0
batch_size: 16
epochs: 12
lr: 2e-2
milestones: [10]
eval_every: 2
log_every: 256
precision: fp32
