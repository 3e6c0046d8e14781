// The core alone, without the languages that the package's main entry bundles.
declare module "prismjs/components/prism-core" {
  import Prism from "prismjs";
  export default Prism;
}

declare module "prismjs/components/prism-python";
