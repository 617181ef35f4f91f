# Not a published recipe: for your own train.jsonl and val.jsonl, after `python -m tools.features`. Give data=FOLDER.
features: features.h5
feature_size: 0
feature_norm: training_set
glove: none
min_count: 1

encoder: hciae
p1: false  # your answers may well depend on earlier rounds
decoder: gen  # writes its answers; disc picks from those of the training set
shortcut: true
embedding_size: 64
hidden_size: 128
layers: 1
dropout: 0.1
dropout_fc: 0.1

step_per: dialog
batch_size: 16
min_epoch: 1600
epochs: 8
lr: 5e-3
warmup_epochs: 0.5
milestones: [6, 7]
gamma: 0.3
eval_every: 2
log_every: 100
