"""AnnotatedBox detection with CenterNet: all of it that needs no framework."""
