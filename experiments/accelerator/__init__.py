"""Does a step on the accelerator agree with the CPU's, and how fast is the default recipe there?"""
