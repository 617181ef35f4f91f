# The STAR loss on a pretrained ResNet-18, for images with 68-point .pts files: two CPU cores suffice.
# Not a published recipe. It was chosen on a part of LFPW's training set.
_base_: 300w.yml
backbone: timm/resnet18.a1_in1k
attention: false
input_size: 112
depth: 2
width: 64
margin: 0.15
flip_test: true
heat_weight: 0.3
rotation: 15
distortion: 0.7

batch_size: 16
epochs: 64
optimizer: adamw
lr: 6e-3
schedule: cosine
beta2: 0.99
weight_decay: 0.05
ema: false
eval_every: 16
log_every: 50
