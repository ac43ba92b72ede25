"""Do heat maps follow the lesion, and does the score rest on their hottest places?"""
