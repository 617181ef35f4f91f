# The papers report shots=2, 4, 8 and 16 on HMDB51, UCF101 and SSv2.
method: vifi
shots: 16
frames: 32
batch_size: 64
micro_batch_size: 8  # for cards of 40 GB
epochs: 50
warmup_epochs: 5
lr: 2e-6
lr_lag: 0.5
eval_every: 10
