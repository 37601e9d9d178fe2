"""One `Learner` per trainable encoder: its loss, augmentation, schedule and descriptor."""
