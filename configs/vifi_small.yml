# Not a published recipe: a start for your own few dozen videos, quick enough for a CPU.
method: vifi
split_capitals: true
frames: 4
batch_size: 4
epochs: 8
warmup_epochs: 0.5
lr: 1e-5
eval_every: 4
log_every: 10
