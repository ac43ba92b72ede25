"""The engines and their devices, the memory plan, and the way from images to features and scores."""
