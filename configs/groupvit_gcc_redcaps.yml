# GroupViT on GCC3M, GCC12M and RedCaps (Xu et al., CVPR 2022): 50.8 mIoU on VOC and 51.6 top-1 on ImageNet.
_base_: groupvit_gcc_yfcc.yml
train_data:
  - gcc3m_shards/gcc-train-{000000..000436}.tar
  - gcc12m_shards/gcc-conceptual-12m-{000000..001943}.tar
  - redcap12m_shards/redcap12m-{000000..001211}.tar
multi_label: 0
