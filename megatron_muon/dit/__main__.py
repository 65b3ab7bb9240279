from megatron_muon.dit.cli import main

if __name__ == "__main__":
    main()
