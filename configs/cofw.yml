# The paper's recipe (train_star.py's defaults) on COFW. Published NME: 4.62.
data: data/COFW  # holds COFW_train_color.mat and COFW_test_color.mat
authors_offset: 1  # their labels stayed 1-based
detector: opencv/face_detection_yunet

points: 29
normaliser: [[16], [17]]  # inter-pupil; inter-ocular is [[8], [9]]
failure_threshold: 0.1
edges:  # left and right as in the picture
  - [0, 4, 2, 5, 0]  # left brow
  - [1, 6, 3, 7, 1]  # right brow
  - [8, 12, 10, 13, 8]  # left eye
  - [9, 14, 11, 15]  # right eye: open, as in the published recipe
  - [18, 20, 19, 21, 18]  # nose
  - [22, 26, 23, 27, 22]  # lower lip
  - [22, 24, 23, 25, 22]  # upper lip
flip_pairs:
  [[0, 1], [2, 3], [4, 6], [5, 7], [8, 9], [10, 11], [12, 14], [13, 15], [16, 17], [18, 19], [22, 23]]
