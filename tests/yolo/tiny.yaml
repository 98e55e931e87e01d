# YOLO11's kinds of block, once each.
nc: 3
backbone:
  - [-1, 1, Conv, [8, 4, 4, 0]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, C3k2, [16, False]]
  - [-1, 1, Conv, [16, 3, 2]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [[-1], 1, Detect, [nc]]
