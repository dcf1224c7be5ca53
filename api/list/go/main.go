// Prints the facts of the Go API, from the export data in the file that it is given.
package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"log"
	"os"
	"strings"
)

func spell(t types.Type) string {
	return types.TypeString(t, func(from *types.Package) string {
		if from.Path() == "kvferry" {
			return ""
		}
		return from.Name()
	})
}

// signature leaves out the names of parameters and results, which no caller can see.
func signature(function types.Type) string {
	s := function.(*types.Signature)
	list := func(tuple *types.Tuple) string {
		var spelled []string
		for each := range tuple.Variables() {
			spelled = append(spelled, spell(each.Type()))
		}
		return strings.Join(spelled, ", ")
	}
	text := ""
	for each := range s.TypeParams().TypeParams() {
		text += fmt.Sprintf("[%s %s]", each, spell(each.Constraint()))
	}
	text += fmt.Sprintf("(%s) (%s)", list(s.Params()), list(s.Results()))
	if s.Variadic() {
		text += ", variadic"
	}
	return text
}

func describeType(name string, t types.Type) {
	if fields, isStruct := t.Underlying().(*types.Struct); isStruct {
		fmt.Printf("type %s struct\n", name)
		var names []string
		for field := range fields.Fields() {
			if field.Exported() {
				fmt.Printf("type %s has %s %s\n", name, field.Name(), spell(field.Type()))
				names = append(names, field.Name())
			}
		}
		// A caller may then write a literal with no keys.
		if len(names) == fields.NumFields() {
			fmt.Printf("type %s has only: %s\n", name, strings.Join(names, ", "))
		}
	} else {
		fmt.Printf("type %s %s\n", name, spell(t.Underlying()))
	}
	if types.Comparable(t) {
		fmt.Printf("type %s is comparable\n", name)
	}
	for _, receiver := range []types.Type{t, types.NewPointer(t)} {
		for method := range types.NewMethodSet(receiver).Methods() {
			if method.Obj().Exported() {
				fmt.Printf("method (%s) %s%s\n", spell(receiver), method.Obj().Name(), signature(method.Type()))
			}
		}
	}
}

func main() {
	open := func(string) (io.ReadCloser, error) { return os.Open(os.Args[1]) }
	api, err := importer.ForCompiler(token.NewFileSet(), "gc", open).Import("kvferry")
	if err != nil {
		log.Fatal(err)
	}
	for _, name := range api.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch object := api.Scope().Lookup(name).(type) {
		case *types.Const:
			fmt.Printf("const %s %s = %s\n", name, spell(object.Type()), object.Val())
		case *types.Var:
			fmt.Printf("var %s %s\n", name, spell(object.Type()))
		case *types.Func:
			fmt.Printf("func %s%s\n", name, signature(object.Type()))
		case *types.TypeName:
			describeType(name, object.Type())
		}
	}
}
