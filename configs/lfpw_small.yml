# A laptop-size network on 300W's LFPW folders: minutes on two CPU cores. Not a published recipe.
_base_: 300w.yml
train_folders: [lfpw/trainset]
test_folders: [lfpw/testset]
input_size: 64
stacks: 1
width: 96
depth: 3
awing_weight: 1  # on 16 x 16 maps the paper's 10 drowns the landmark loss
batch_size: 16
epochs: 50
lr: 6e-3
milestones: [40, 47]
ema_half_life: 1000
eval_every: 5
log_every: 74
