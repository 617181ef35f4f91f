# `python demo.py video_clip` draws this data, and an untrained CLIP of two blocks that sees 32 x 32 pixels.
data: data/video_clip_demo
backbone: data/video_clip_demo/clip.pt
frames: 4
batch_size: 16
micro_batch_size: 16
epochs: 25
warmup_epochs: 1
lr: 2e-3
eval_every: 5
log_every: 100
