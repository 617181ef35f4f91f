_base_: vifi_few_shot.yml
method: tc_clip
frames: 16
lr_lag: 0.25
test_clips: 2
