# A tiny network for the faces that `python demo.py star` draws.
_base_: wflw.yml
data: data/star_demo
detector: none
input_size: 64
stacks: 1
width: 64
depth: 3
awing_weight: 1  # on 16 x 16 maps the paper's 10 drowns the landmark loss
batch_size: 16
epochs: 14
lr: 4e-3
milestones: [11]
ema_half_life: 300
eval_every: 2
log_every: 32
