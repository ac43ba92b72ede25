"""Finding users' images and masks, and turning them into the squares that models see."""
