"""Decodes one image or one clip of audio, with libraries that release the GIL."""
