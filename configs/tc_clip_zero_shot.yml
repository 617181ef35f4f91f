_base_: vifi_zero_shot.yml
method: tc_clip
frames: 16
lr_lag: 0.0625
test_clips: 2
weight_ensemble: 0.7  # in --eval and --predict; 1 scores the fine-tuned weights alone
