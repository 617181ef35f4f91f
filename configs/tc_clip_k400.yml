# TC-CLIP, supervised on Kinetics-400: 85.2 top-1 in the paper (Kim et al., ECCV 2024).
_base_: vifi_k400.yml
method: tc_clip
lr_lag: 0.03125
