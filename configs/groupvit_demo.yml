# `python demo.py groupvit` draws this data: scenes of 64 x 64 pixels, and a tokenizer for their few words.
data: data/groupvit_demo
tokenizer: data/groupvit_demo/tokenizer.json
index_folder: data/groupvit_demo/index
train_data: train-{000000..000003}.tar
classification: val
batch_size: 32
lr_batch_size: 32
epochs: 16
warmup_epochs: 1
lr: 6e-3
multi_label: 2
eval_every: 4
log_every: 200
image_size: [64, 64]
patch: 8
position_grid: 8
width: 48
heads: 2
depths: [1, 0]
group_tokens: [4]
groups: [4]
# Attention alone can read scenes this simple, and the groups then stay rough. Frozen at its small initial weights, it
# leaves the grouping as the only way from the pixels to the caption.
freeze: [encoders.image.*.qkv.*, encoders.image.*.out.*, encoders.image.*.look_v.*, encoders.image.*.look_out.*]
drop_path: 0
text_width: 32
text_heads: 2
text_depth: 1
projector_width: 128
embedding_size: 32
min_crop_area: 0.25
erase: 0
rand_augment: 0  # colours tell the things apart
prompt_templates: a photo of a {}.
class_templates: a photo of a {}.
mask_size: 128
window: 64
person_size: [64, 64]
