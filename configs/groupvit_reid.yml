# Text-to-image person search on CUHK-PEDES, ICFG-PEDES or RSTPReid, with --weights; `data` is the dataset's folder.
# Size, batch, length and rate are those with which IRRA (Jiang and Ye, CVPR 2023) tunes CLIP. Its two losses on
# identities join GroupViT's.
# No score has been published for this, and it has not been tuned.
image_size: [384, 128]
batch_size: 64
lr_batch_size: 64
epochs: 60
warmup_epochs: 5
lr: 1e-5
warmup_lr: 1e-6
min_lr: 0
sdm_weight: 1
id_weight: 1
multi_label: 0  # single words, such as "man" or "shirt", fit too many people
min_crop_area: 0.8
rand_augment: 0  # it changes the colours of clothes
erase: 0.5
