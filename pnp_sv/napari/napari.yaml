name: pnp-sv
display_name: pnp-sv
contributions:
  commands:
    - id: pnp-sv.deblur
      title: Deblur
      python_name: pnp_sv.napari.widget:Deblur
    - id: pnp-sv.read
      title: Read an image with its optics
      python_name: pnp_sv.napari.layers:reader
  widgets:
    - command: pnp-sv.deblur
      display_name: Deblur
  readers:
    - command: pnp-sv.read
      accepts_directories: true
      filename_patterns:
        ["*.tif", "*.tiff", "*.btf", "*.tf8", "*.zarr", "*.nd2", "*.czi", "*.lif", "*.xisf",
         "*.dng", "*.cr2", "*.cr3", "*.crw", "*.nef", "*.nrw", "*.arw", "*.raf", "*.orf", "*.rw2",
         "*.pef", "*.srw", "*.3fr", "*.iiq",
         "*.fits", "*.fits.fz", "*.fits.gz", "*.fits.bz2", "*.fit", "*.fit.fz", "*.fit.gz",
         "*.fit.bz2", "*.fts", "*.fts.fz", "*.fts.gz", "*.fts.bz2"]
