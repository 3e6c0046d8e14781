// Builds the bundle that the Python package carries. With --check, only compares it.
import { mkdirSync, readdirSync, readFileSync, writeFileSync, existsSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const here = fileURLToPath(new URL(".", import.meta.url));
const target = join(here, "../src/torchblame/report/html/assets");

const result = await build({
  absWorkingDir: here,
  entryPoints: [
    { in: "src/main.tsx", out: "page" },
    { in: "src/styles/index.css", out: "page" },
  ],
  outdir: target,
  bundle: true,
  minify: true,
  format: "iife",
  target: ["es2022"],
  legalComments: "none",
  metafile: true,
  write: false,
});

/** The licence of each package that has code in the bundle. Every page carries them. */
function notices() {
  const packages = Object.values(result.metafile.outputs)
    .flatMap((output) => Object.entries(output.inputs))
    .filter(([, input]) => input.bytesInOutput > 0)
    .map(([path]) => /node_modules\/((?:@[^/]+\/)?[^/]+)/.exec(path)?.[1])
    .filter(Boolean);
  return [...new Set(packages)]
    .sort()
    .map((name) => {
      const folder = join(here, "node_modules", name);
      const { version } = JSON.parse(readFileSync(join(folder, "package.json"), "utf8"));
      const licence = readdirSync(folder).find((file) => /^licen[cs]e/i.test(file));
      const text = readFileSync(join(folder, licence), "utf8").replaceAll("\r", "").trim();
      return `${name} ${version}\n\n${text}\n`;
    })
    .join("\n\n");
}

const files = new Map(result.outputFiles.map((file) => [file.path, file.text]));
files.set(join(target, "LICENSES.txt"), notices());

if (process.argv.includes("--check")) {
  const stale = [...files].filter(
    ([path, text]) => !existsSync(path) || readFileSync(path, "utf8") !== text,
  );
  for (const [path] of stale) console.error(`${path} is stale: run "npm run build" in web/.`);
  process.exitCode = stale.length ? 1 : 0;
} else {
  mkdirSync(target, { recursive: true });
  for (const [path, text] of files) writeFileSync(path, text);
}
