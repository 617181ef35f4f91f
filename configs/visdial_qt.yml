# P2 by question types: stage 1's loop, from its --weights or from the start, also rewards each type's usual answers.
_base_: visdial.yml
loss: qt
ce_weight: 0.4
epochs: 6
milestones: [2, 5]
