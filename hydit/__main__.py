from hydit.cli import main

raise SystemExit(main())
