_base_: vifi_zero_shot.yml
method: tc_clip
frames: 16
micro_batch_size: 16  # for cards of 40 GB
lr_lag: 0.0625
test_clips: 2
weight_ensemble: 0.7  # in --eval and --predict; 1 scores the fine-tuned weights alone
