# Stage 2 (P2), on the 2,000 training dialogs with dense annotations. Give stage 1's model with --weights.
_base_: visdial.yml
loss: r3
batch_size: 12
epochs: 3
lr: 2e-3
warmup_epochs: 0
milestones: [2]
gamma: 0.3
log_every: 20
