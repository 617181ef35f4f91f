# Stage 1 of Qi et al. (CVPR 2020): their LF, with P1 since `p1` is on for every encoder that has it.
# They go on to visdial_dense.yml after 6 to 8 of these epochs.
data: data/visdial
encoder: lf_enhanced
batch_size: 128
epochs: 15
lr: 4e-3
milestones: [5, 7, 9]
gamma: 0.4
dropout: 0.4
dropout_fc: 0.25
log_every: 100
