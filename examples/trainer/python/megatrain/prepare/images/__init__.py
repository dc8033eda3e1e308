"""Reads the images of records, and makes their tokens and pixels with Hugging Face's own image processors.

A *picture* is one of the user's images. It gives one *view*, or several if the model's processor splits it. A view has
a height, a width and one run of image tokens. A token file only refers to its pictures, and holds none of their pixels.

1. `placing` matches a record's images with its marks, and `marks` carries those through the chat template.
2. `storage` finds where each picture's bytes lie, with `parquet_pages` for those within a Parquet file.
3. `reader` has `decoding` check each picture, asks `processors` for its views, and puts their tokens into the sample.
4. While a model trains, `worker` reads each picture again, and gives the command the pixels of its views.

Pillow and the processors are imported only when the first image comes.
"""
