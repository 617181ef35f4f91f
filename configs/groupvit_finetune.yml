# A starting point for your own pairs, with --weights. It is no published recipe, and has not been tuned.
# Only the projectors: --opts 'freeze=[encoders.*]'
batch_size: 256
lr_batch_size: 256
epochs: 10
warmup_epochs: 1
lr: 2e-5
warmup_lr: 0
min_lr: 1e-6
min_crop_area: 0.5
