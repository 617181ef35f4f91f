# faces_fast.yml for your own keypoints, of any object. Give only data=FOLDER; docs/star.md lists the formats.
_base_: faces_fast.yml
data: ""
train_folders: []
test_folders: []
authors_offset: 0

points: 0  # with their names, skeleton and left-right pairs, from the data
edges: []
flip_pairs: []
normaliser: []  # errors are shares of the box's side; [[0], [1]] divides by the distance between two points
failure_threshold: 0.1

crop: box  # or the whole picture where there is none; never the true points, which --predict does not have
detector: none
