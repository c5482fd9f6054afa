"""From the images in a request to what stands for each in its prompt. See `docs/images.md`."""
