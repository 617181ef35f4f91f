# The paper's recipe (train_star.py's defaults) on 300W. Published NME: 2.87 full, 2.52 common, 4.32 challenging.
data: data/300W
train_folders: [afw, helen/trainset, lfpw/trainset]
test_folders: [helen/testset, lfpw/testset, ibug]
authors_offset: -1  # their labels lie one pixel up and left of the truth
detector: opencv/face_detection_yunet

points: 68
normaliser: [[36], [45]]  # inter-ocular; inter-pupil is [[36, 37, 38, 39, 40, 41], [42, 43, 44, 45, 46, 47]]
failure_threshold: 0.05
edges:  # left and right as in the picture
  - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]  # jaw
  - [17, 18, 19, 20, 21]  # left brow
  - [22, 23, 24, 25, 26]  # right brow
  - [27, 28, 29, 30]  # bridge of the nose
  - [31, 32, 33, 34, 35]  # base of the nose
  - [36, 37, 38, 39, 40, 41, 36]  # left eye
  - [42, 43, 44, 45, 46, 47, 42]  # right eye
  - [48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 48]  # outer lips
  - [60, 61, 62, 63, 64, 65, 66, 67, 60]  # inner lips
flip_pairs:
  [[0, 16], [1, 15], [2, 14], [3, 13], [4, 12], [5, 11], [6, 10], [7, 9], [17, 26], [18, 25], [19, 24],
   [20, 23], [21, 22], [31, 35], [32, 34], [36, 45], [37, 44], [38, 43], [39, 42], [40, 47], [41, 46],
   [48, 54], [49, 53], [50, 52], [55, 59], [56, 58], [60, 64], [61, 63], [65, 67]]
