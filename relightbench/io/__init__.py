"""File input and output: directories, zips, images, depth, checkpoints, tables and downloads."""
