"""Clips: folders of frames, stacks and videos.

dataset.py    `ClipDataset`
finding.py    finds the clips below a folder
series.py     separates one folder's frames into a series for each video
"""
