from megatron_muon.megatron.launcher import main

if __name__ == "__main__":
    main()
