from shoal.launcher.cli import shoal_main

shoal_main()
