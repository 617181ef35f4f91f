# `python demo.py groupvit` draws this data: scenes of 64 x 64 pixels, and a tokenizer for their few words.
data: data/groupvit_demo
tokenizer: data/groupvit_demo/tokenizer.json
index_folder: data/groupvit_demo/index
train_data: train-{000000..000003}.tar
classification: val
batch_size: 32
lr_batch_size: 32
epochs: 6
warmup_epochs: 0.3
lr: 2e-3
multi_label: 2
eval_every: 2
log_every: 128
image_size: [64, 64]
patch: 8
position_grid: 8
width: 48
heads: 2
# One block could read scenes this simple by itself, and the groups would then miss the things. Without any, a thing's
# colour survives only in a group of its own.
depths: [0, 0]
group_tokens: [16]
groups: [16]
gumbel: false  # a model this small escapes the noise by using a single group
small_group: 8
drop_path: 0
text_width: 32
text_heads: 2
text_depth: 1
projector_width: 128
embedding_size: 32
min_crop_area: 0.6
erase: 0
rand_augment: 0  # colours tell the things apart
prompt_templates: a photo of a {}.
class_templates: a photo of a {}.
background_words: [sand, slate, moss, mud]
mask_size: 128
window: 64
person_size: [64, 64]
