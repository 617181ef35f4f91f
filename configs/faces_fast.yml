# The STAR loss on a pretrained ResNet-18, for images with 68-point .pts files: minutes on two CPU cores.
# Not a published recipe. It was chosen on a part of LFPW's training set.
_base_: 300w.yml
backbone: timm/resnet18.a1_in1k
attention: false
input_size: 96
depth: 2
width: 64
margin: 0.15
heat_weight: 0.3

batch_size: 16
epochs: 48
optimizer: adamw
lr: 6e-3
schedule: cosine
beta2: 0.99
weight_decay: 0.05
ema: false
eval_every: 12
log_every: 50
