_base_: vifi_base_to_novel.yml
method: tc_clip
frames: 16
epochs: 12
warmup_epochs: 2
lr: 3.33e-6
lr_lag: 0.25
test_clips: 2
