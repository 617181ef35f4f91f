# The challenge starter's late fusion with the discriminative decoder. Its released file has train_split: trainval.
data: data/visdial
encoder: lf
glove: none
batch_size: 128
micro_batch_size: 64
epochs: 20
lr: 1e-2
milestones: [4, 7, 10]
gamma: 0.1
dropout: 0.5
