# Start it from ViFi-CLIP trained on Kinetics-400: --weights FILE
_base_: vifi_few_shot.yml
method: vifi_prompted
prompt_tokens: 10
prompt_depth: 12
lr: 8e-3
