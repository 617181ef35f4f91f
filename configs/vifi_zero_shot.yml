# Train on Kinetics-400, then --eval on another dataset: data=/datasets/ucf101 splits=[1,2,3]
method: vifi
frames: 32
batch_size: 256
micro_batch_size: 8  # for cards of 40 GB
epochs: 10
warmup_epochs: 5
lr: 8e-6
lr_lag: 0.125
