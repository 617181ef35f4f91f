# GroupViT on GCC3M, GCC12M and YFCC14M (Xu et al., CVPR 2022): 52.3 mIoU on VOC and 43.7 top-1 on ImageNet.
# `data` is the folder that holds these, and imagenet_shards and VOCdevkit if they are to be scored.
# The one-stage model: --opts 'depths=[6,6]' 'group_tokens=[64]' 'groups=[8]'
train_data:
  - gcc3m_shards/gcc-train-{000000..000436}.tar
  - gcc12m_shards/gcc-conceptual-12m-{000000..001943}.tar
  - yfcc14m_shards/yfcc14m-{000000..001888}.tar
multi_label: 3
batch_size: 4096
micro_batch_size: 512  # for cards of 40 GB: one of eight GPUs' share, so that nothing is encoded twice
epochs: 30
warmup_epochs: 2
lr: 1.6e-3
