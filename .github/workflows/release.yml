name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # A test upgrades from the chart of an earlier release.
          persist-credentials: false
      - name: Check the tag and the registry
        run: |
          version=$(make -s version)
          if [[ ! $TAG =~ ^v[0-9]+\.[0-9]+\.[0-9]+$ || $TAG != "v$version" ]]; then
            echo "The tag is $TAG. It must be vX.Y.Z, with the version in pyproject.toml, which is $version." >&2
            exit 1
          fi
          if [[ $REGISTRY != ?*/?* ]]; then
            echo "Set the repository variable REGISTRY to HOST/NAMESPACE." >&2
            exit 1
          fi
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: .ci/run
      - name: Build the wheel and the chart
        run: make wheel chart REPOSITORY="$REGISTRY/kvpick"
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Log in
        env:
          USERNAME: ${{ vars.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          .tools/bin/helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
      # The image goes first, so that no published chart names an image that is missing.
      - name: Publish the image
        run: make image REPOSITORY="$REGISTRY/kvpick" BUILDER="docker buildx" ARGS="--platform linux/amd64,linux/arm64 --push"
      - name: Publish the chart
        run: .tools/bin/helm push dist/kvpick-*.tgz "oci://$REGISTRY/charts"
      - name: Publish the wheel
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$TAG" dist/* constraints.txt --verify-tag --generate-notes
