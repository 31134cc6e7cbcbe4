from shoal.launcher.cli.main import shoal_main

shoal_main()
