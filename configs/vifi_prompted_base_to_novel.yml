# Start it from ViFi-CLIP trained on Kinetics-400: --weights FILE
_base_: vifi_base_to_novel.yml
method: vifi_prompted
prompt_tokens: 16
prompt_depth: 9
lr: 4e-2
