"""What both ends of the bridge know of images: their cost in tokens, their files, and their ids."""
