from lightning_gpustats._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
