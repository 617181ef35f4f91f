# ViFi-CLIP, supervised on Kinetics-400: 83.9 top-1 in the paper (Rasheed et al., CVPR 2023).
# One tower only: --opts method=vifi_image (or vifi_text) lr=8e-6 batch_size=256 lr_lag=0.125
method: vifi
frames: 16
batch_size: 512
micro_batch_size: 16  # for cards of 40 GB
epochs: 30
warmup_epochs: 5
lr: 2.2e-5
lr_lag: 0.0625
test_clips: 4
test_crops: 3
eval_every: 10  # twelve views of the validation set cost a third of an epoch
